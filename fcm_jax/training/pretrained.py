"""Find trained weights, and carry them over to a network that is to be fine-tuned."""

import re
from pathlib import Path

from flax.traverse_util import flatten_dict, unflatten_dict

from fcm_jax import hub
from fcm_jax.errors import InputError
from fcm_jax.training.run_folder import RunFolder
from fcm_jax.weights import METADATA_KEY, Trained, Variables, open_safetensors, read_weights

SHIPPED = Path(__file__).parents[1] / "pretrained"


def load_trained(source: str | Path, model_name: str | None = None) -> Trained:
    """From a run folder, a safetensors file, a shipped model's name or a timm hub name.

    `model_name` is needed only for a PyTorch file that comes with no config.json.
    """
    path = Path(source).expanduser()
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.safetensors"))}
    if path.is_dir():
        return RunFolder(path).trained()
    if path.is_file():
        with open_safetensors(path) as file:
            ours = METADATA_KEY in (file.metadata() or {})
        return read_weights(path) if ours else hub.read_torch_weights(path, model_name)
    if str(source) in shipped:
        return read_weights(shipped[str(source)])
    if name := hub_name(source):
        return hub.download_weights(name)
    raise InputError(
        f"there is no run folder or weights file {source}. "
        f"Names that work too: {', '.join([*shipped, 'timm/resnet18.a1_in1k'])}"
    )


def hub_name(source: str | Path) -> str | None:
    """On Windows, a name that has passed through a `Path` has a backslash for its slash."""
    match = re.fullmatch(r"timm[/\\]([\w.-]+)", str(source))
    return f"timm/{match[1]}" if match and not Path(source).exists() else None


def transfer(source: Trained, target: Trained) -> Variables:
    """The target's variables, with the source's whole backbone and what fits of its head.

    The classifier carries over only if the classes are the same.
    """
    old, new = (flatten_dict(trained.variables) for trained in (source, target))

    def backbone(flat: dict) -> set[tuple[str, tuple[int, ...]]]:
        return {("/".join(k[1:]), v.shape) for k, v in flat.items() if k[1] != "readout"}

    if misfits := sorted({name for name, _ in backbone(old) ^ backbone(new)}):
        raise InputError(
            f"the weights are for {source.card.label} and do not fit {target.card.label} as "
            f"configured: {len(misfits)} arrays differ, such as {misfits[0]}"
        )
    if source.card.class_names != target.card.class_names:
        old = {key: array for key, array in old.items() if "classifier" not in key}
    kept = {key: old[key] for key in new.keys() & old.keys() if old[key].shape == new[key].shape}
    return unflatten_dict(new | kept)
