"""Find trained weights: ours, PyTorch's, or the hub's."""

import dataclasses
import re
from pathlib import Path

import flax.linen as nn

from fcm_jax.errors import InputError
from fcm_jax.inference import hub
from fcm_jax.runs.card import shapes_by_name
from fcm_jax.runs.folder import RunFolder
from fcm_jax.runs.weights import METADATA_KEY, Trained, open_safetensors, read_weights

SHIPPED = Path(__file__).parent / "pretrained"


def load_trained(
    source: str | Path,
    model_name: str | None = None,
    model: nn.Module | None = None,
    step: int | None = None,
) -> Trained:
    """`find_trained`, with the user's `model` in it if the weights need one."""
    card, variables = find_trained(source, model_name, step)
    if model is None:
        if card.own:
            raise InputError(
                f"{source} was trained with a module of your own ({card.name}), which is not "
                "stored. Pass it again: as fcm_jax.load(path, model=...), or on the command line "
                "with --config and the file that defines it."
            )
        return Trained(card, variables)
    card = dataclasses.replace(card, model=model, own=True)
    stored, wanted = shapes_by_name(variables), shapes_by_name(card.shapes())
    if misfits := sorted({name for name, _ in stored.items() ^ wanted.items()}):
        raise InputError(
            f"the weights in {source} do not fit this {type(model).__name__}: {len(misfits)} "
            f"variables differ. {misfits[0]} is {stored.get(misfits[0], 'missing')} there, and "
            f"{wanted.get(misfits[0], 'missing')} in the module."
        )
    return Trained(card, variables)


def find_trained(
    source: str | Path, model_name: str | None = None, step: int | None = None
) -> Trained:
    """From a run folder, a safetensors file, a shipped model's name or a timm hub name.

    `model_name` is needed only for a PyTorch file that comes with no config.json.
    """
    path = Path(source).expanduser()
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.safetensors"))}
    if path.is_dir():
        return RunFolder(path).trained(step)
    if step is not None:
        raise InputError(f"only a run folder has steps to choose from, and {source} is none")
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
