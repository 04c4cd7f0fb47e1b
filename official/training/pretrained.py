"""Finds pretrained weights: on Hugging Face, in a folder of its format, or in another run."""

import dataclasses
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from official import files
from official.errors import UserError
from official.outputs.config import RunConfig
from official.run import checkpoints
from official.run import config as run_config
from official.training.settings import Settings

__all__ = ["Pretrained"]

# A copy of a model may have any name. It is known by the flag for its size, which it keeps.
_ARCHITECTURE_OF_FLAG = {"resnet_size": "resnet", "detr_size": "detr", "base_filters": "unet"}
_IMAGENET_CLASSES = Path(__file__).parents[1] / "datasets/embedded/imagenet_classes.txt"
_MOST_CLASSES = 1_000_000
_TORCH_NAMES = {
    "kernel": "weight",
    "embeddings": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """Weights, with the `config.json` of a run, of the transformers library or of timm."""

    name: str  # As the user gave it.
    model: str  # The architecture, such as "resnet".
    folder: Path
    config: dict[str, Any]

    @classmethod
    def find(cls, name: str, *models: str) -> "Pretrained":
        """Finds weights, and downloads them if need be.

        Args:
            name: A Hugging Face name with any @revision, a folder of that format, or a run.
            *models: The models whose weights will do. A renamed copy of one of our models takes
                the weights of the original, and the other way round.
        """
        is_local = files.in_bucket(name) or Path(name).exists()
        folder = Path(name) if is_local else _download(name, "config.json")
        try:
            config = dict(json.loads(files.read_bytes(folder / "config.json")))
            stored_model = _stored_model(config)
            candidates = [stored_model, *_architectures(config.get("settings", ()))]
        except (OSError, ValueError, TypeError, RecursionError):
            raise UserError(
                f"{name} has no readable config.json.", advice="Check --pretrained."
            ) from None
        wanted = [*models, *_architectures_of_models(models)]
        model = next((candidate for candidate in candidates if candidate in wanted), None)
        if model is None:
            held = stored_model or "another model"
            raise UserError(f"{name} holds {held}, not {models[0]}.", advice="Check --pretrained.")
        if not is_local:  # Only now, so that a model which we cannot read is not fetched.
            commit = folder.name  # The weights must be those of the config that was read.
            folder = _download(f"{name.partition('@')[0]}@{commit}", "model.safetensors")
        if "format_version" in config and not run_config.read(folder, str(stored_model)):
            raise UserError(
                f"{name} has no checkpoint.", advice="Give --pretrained a run that has trained."
            )
        return cls(name, model, folder, config)

    @property
    def is_run(self) -> bool:
        return "format_version" in self.config

    @property
    def is_timm(self) -> bool:
        """Whether they are timm's, whose ResNets have torchvision's names."""
        return "architecture" in self.config

    @property
    def run(self) -> RunConfig | None:
        """The settings and the facts of the run that made these weights, if it was one of ours."""
        if not self.is_run:
            return None
        return run_config.from_json(self.config, self.folder / "config.json")

    @staticmethod
    def imagenet_labels() -> list[str]:
        """The names that published weights give to ImageNet's 1,000 classes."""
        return _IMAGENET_CLASSES.read_text().splitlines()

    def labels(self) -> list[str]:
        """The class names of published weights."""
        if self.is_timm:
            return _timm_labels(self.config)
        names = self.config.get("id2label", {})
        return [names.get(str(i), str(i)) for i in range(1 + max(map(int, names), default=1))]

    def arrays(
        self, paths: Iterable[str], their_name: Callable[[str], str], which: str = "last"
    ) -> dict[str, np.ndarray]:
        """Returns, in Keras's layout, an array for each of these variable paths that has one.

        Args:
            paths: The Keras paths of the variables that are wanted.
            their_name: Turns the path of a layer into the name of its module in their library.
            which: A run's "last" or "best" checkpoint.
        """
        if self.is_run:
            stored, _ = checkpoints.decode(checkpoints.Checkpoints(self.folder).read(which))
            stored = checkpoints.with_averages(stored)
            names = {path: checkpoints.MODEL + path for path in paths}
            return {path: stored[name] for path, name in names.items() if name in stored}
        if which != "last":
            raise UserError(
                f"{self.name} is no run, so it has no best checkpoint.", advice="Drop the flag."
            )
        try:
            stored = safetensors.numpy.load(files.read_bytes(self.folder / "model.safetensors"))
        except (OSError, TypeError, KeyError, safetensors.SafetensorError) as error:
            raise UserError(
                f"{self.name} needs a whole model.safetensors of fp32 or fp16 weights ({error}). "
                "PyTorch's pickles are not read."
            ) from None
        arrays = {}
        for path in paths:
            layer, _, kind = path.rpartition("/")
            array = stored.get(f"{their_name(layer)}.{_TORCH_NAMES.get(kind, kind)}")
            if array is not None:
                if kind == "kernel":  # From [out, in, ...] to [..., in, out].
                    array = array.transpose(*range(2, array.ndim), 1, 0)
                arrays[path] = array.astype(np.float32)
        return arrays

    def assign(self, variables: Iterable[Any], arrays: Mapping[str, np.ndarray]) -> None:
        """Gives each Keras variable its array. None may be missing, or of another shape.

        Args:
            variables: Those that are to be loaded.
            arrays: What `arrays` returned.
        """
        for variable in variables:
            array = arrays.get(variable.path)
            if array is None or array.shape != tuple(variable.shape):
                raise UserError(
                    f"{self.name} has no weights of shape {tuple(variable.shape)} for "
                    f"{variable.path}.",
                    advice="Drop the flags that change the model's size.",
                )
            variable.assign(array)


def _stored_model(config: Mapping[str, Any]) -> Any:
    if architecture := config.get("architecture"):  # timm's, such as "resnet50" or "resnet50d".
        return "resnet" if re.fullmatch(r"resnet\d+", architecture) else architecture
    return config.get("model_type", config.get("model"))


def _timm_labels(config: Mapping[str, Any]) -> list[str]:
    """As in timm, a model of 1000 classes that names none has ImageNet's."""
    count = config.get("num_classes")
    if not (isinstance(count, int) and 0 < count <= _MOST_CLASSES):
        raise UserError("These weights have no classifier.", advice="Train one, on a --data_dir.")
    names = config.get("label_names")
    if isinstance(names, list) and len(names) == count:
        return list(map(str, names))
    imagenet = Pretrained.imagenet_labels()
    return imagenet if count == len(imagenet) else [str(label) for label in range(count)]


def _architectures(flags: Iterable[str]) -> list[str]:
    return [_ARCHITECTURE_OF_FLAG[flag] for flag in flags if flag in _ARCHITECTURE_OF_FLAG]


def _architectures_of_models(models: Container[object]) -> Iterator[str]:
    """Goes by the flags of the settings classes that have these model names."""
    classes = Settings.__subclasses__()
    while classes:
        settings_class = classes.pop()
        classes += settings_class.__subclasses__()
        if getattr(settings_class, "model", None) in models:
            yield from _architectures(settings_class.about())


def downloaded_commit(name: str | None) -> str | None:
    """The commit that `Pretrained.find` has just taken for a name on Hugging Face."""
    if not name or files.in_bucket(name) or Path(name).exists():
        return None
    import huggingface_hub

    name, _, revision = name.partition("@")
    path = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision or None)
    return Path(path).parent.name if isinstance(path, str) else None


def _download(name: str, file: str) -> Path:
    """Returns the folder of Hugging Face's cache that then has this file."""
    name, _, revision = name.partition("@")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise UserError(
            f"{name} does not exist, and is no Hugging Face name.", advice="Check --pretrained."
        )
    import huggingface_hub
    from huggingface_hub import errors

    huggingface_hub.logging.set_verbosity_error()
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision or None)).parent
    except errors.RemoteEntryNotFoundError:
        raise UserError(
            f"{name} is on Hugging Face, but has no {file}. Only the safetensors of transformers "
            "and of timm are read, and no pickles."
        ) from None
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated.", advice="Accept its terms, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{name} has no revision {revision}.", advice="Check --pretrained."
        ) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"There is no such folder here, and Hugging Face has no model {name}.",
            advice="Check the name; a private one needs HF_TOKEN.",
        ) from None
    except Exception as error:  # The client lets through the errors of its own HTTP library.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"Could not get {name} from Hugging Face ({reason}).",
            advice="Check the network, or give --pretrained a folder, or none for random weights.",
        ) from None
