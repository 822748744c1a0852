"""The subcommands. They import JAX only after parsing, so that help and typos are quick."""

from collections.abc import Callable, Sequence

from fcm_jax.cli.parsing import parse, take_config
from fcm_jax.config import Config
from fcm_jax.config_files import load_config
from fcm_jax.process import tune_jax

CONFIG_HELP = "--config FILE, or a shipped config's name, sets the defaults of the options below."


def train(arguments: Sequence[str]) -> None:
    """Train a network, or resume its run."""
    source, arguments = take_config(arguments)
    default = load_config(source) if source else Config()
    config = parse(
        Config, "train", arguments, default=default, description=f"{train.__doc__} {CONFIG_HELP}"
    )
    tune_jax(config.batch_size // (config.cluster.processes or 1))
    from fcm_jax import training

    workdir, summary = training.train(config)
    if summary:
        print(
            f"Test accuracy {summary['test_top1']:.2%} on {summary['test_examples']:,} images "
            f"(loss {summary['test_loss']:.4f}), with the weights of step "
            f"{summary['reported_step']:,}. The run is in {workdir}"
        )


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": train,
}
