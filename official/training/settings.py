"""The settings that all models share. Each field is a flag; a model's subclass is its recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, TypeVar

from official.arithmetic import round_up
from official.datasets.folder_flags import FolderFlags
from official.distribute import layout
from official.distribute.layout import StrategyName
from official.errors import UserError
from official.settings.flag_fields import command_flag, fixed_flag, flag
from official.settings.flag_set import FlagSet

__all__ = ["OptimizerName", "Schedule", "Settings", "command_flag", "fixed_flag", "flag"]

T = TypeVar("T")
OptimizerName = Literal["sgd", "momentum", "nesterov", "adam", "adamw", "muon"]  # Of --optimizer.
Schedule = Literal["constant", "cosine", "linear", "step"]  # Of --lr_schedule.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """Hardware: how fast, never what is computed"""

    num_gpus: int | None = command_flag(
        None,
        "Replicas for each worker; 0 is one on the CPU, -1 all GPUs. By default one GPU if there "
        "is one. Without GPUs, CPU replicas stand in.",
        short="ng",
        below=1025,
        everyday=True,
    )
    distribution_strategy: StrategyName = command_flag(
        "auto", "auto goes by the launcher and the other flags.", short="ds"
    )
    num_workers: int = command_flag(
        1, "Starts this many workers on this machine.", least=1, below=1025, everyday=True
    )
    worker_hosts: tuple[str, ...] = command_flag((), "Each worker's host:port, for a cluster.")
    task_index: int | None = command_flag(None, "This worker's place in --worker_hosts.")
    cpu_fallback: bool = command_flag(True, "Lets the CPU stand in where there is no GPU.")
    all_reduce_alg: Literal["nccl", "hierarchical_copy", "ring"] | None = command_flag(
        None, "nccl or hierarchical_copy for mirrored; ring or nccl for multi_worker_mirrored."
    )
    num_packs: int = command_flag(1, "Packs for mirrored's all-reduce; 0 packs nothing.", least=0)
    micro_batch_size: int | None = flag(
        None, "Examples in one forward pass. By default it follows the hardware.", least=1
    )
    peer_timeout: float = command_flag(
        300, "Seconds to wait for a worker that is absent, silent or stuck.", least=1, below=2**31
    )
    max_restarts: int = command_flag(
        0, "How often the local launcher resumes the run after a worker is lost.", least=0
    )
    heartbeat_port: int = command_flag(
        0, "The chief's port for heartbeats; 0 picks a free one.", least=0, below=65536
    )
    port_protection: Literal["auto", "namespace", "gate", "off"] = command_flag(
        "auto", "How the machine's other users are kept from the ports of local workers."
    )

    def choose_layout(self) -> layout.Layout:
        """Who computes, by these flags and the launcher's variables."""
        chosen = layout.choose_layout(
            self.distribution_strategy,
            self.num_gpus,
            self.num_workers,
            self.worker_hosts,
            self.task_index,
        )
        layout.check_all_reduce(chosen.strategy, self.all_reduce_alg, self.num_packs)
        return chosen


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """Arithmetic"""

    deterministic: bool = flag(
        False, "Gives the same weights, bit for bit, in every layout.", everyday=True
    )
    portable: bool = flag(
        False, "Gives those bits on every x86-64 processor with AVX2. It implies --deterministic."
    )
    dtype: Literal["fp32", "bf16", "fp16"] = flag(
        "fp32", "The type to compute in. Weights stay fp32, and fp16 scales its loss."
    )
    enable_xla: bool = flag(False, "Compiles the forward and backward pass with XLA.")
    fp16_compression: bool = flag(False, "Sends gradients between replicas as fp16.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """Recipe"""

    seed: int = fixed_flag(
        0, "Decides first weights, order, augmentation and dropout.", least=0, below=2**32
    )
    batch_size: int = flag(
        128, "The global batch, over all replicas.", short="bs", least=1, below=2**24, everyday=True
    )
    train_epochs: int = flag(10, "The length of the schedule.", short="te", least=1, everyday=True)
    optimizer: OptimizerName = fixed_flag(
        "adam",
        "momentum and nesterov are SGD with 0.9. muon is nesterov, with Muon for convolutions.",
    )
    learning_rate: float = flag(
        1e-3, "The peak of the schedule.", short="lr", least=0, everyday=True
    )
    lr_schedule: Schedule = flag("cosine", "How the rate falls.")
    lr_steps: tuple[float, ...] = flag(
        (0.5, 0.75), "The fractions of the schedule at which `step` divides the rate by 10."
    )
    warmup_epochs: float = flag(0.0, "Epochs over which the rate rises from zero.", least=0)
    weight_decay: float = flag(
        0.0,
        "On kernels: an L2 penalty, or decoupled for adamw. Muon's get ten times this, decoupled.",
        least=0,
    )
    clip_norm: float = flag(
        0.0, "The global gradient's largest norm; 0 turns clipping off.", least=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """The run"""

    mode: Literal["train", "eval", "predict", "export", "inspect"] = command_flag(
        "train",
        "train also evaluates; inspect only shows what is read from the data.",
        everyday=True,
    )
    data_dir: str | None = flag(
        None, "Your data. Without it, a small embedded set.", is_path=True, everyday=True
    )
    use_synthetic_data: bool = flag(False, "Uses random data in memory, to measure speed.")
    model_dir: str | None = command_flag(
        None,
        "An existing run to resume, or a new folder. By default a new one under runs/.",
        everyday=True,
    )
    config: str | None = command_flag(
        None,
        "Another run, whose settings a new one starts with. Flags that you give win.",
        is_path=True,
    )
    checkpoint: Literal["last", "best"] = command_flag(
        "last", "The weights for eval, predict and export."
    )
    inputs: str | None = command_flag(None, "For predict: a file or a folder.", everyday=True)
    export_dir: str | None = command_flag(
        None, "For export: the folder to write into.", everyday=True
    )
    export_format: Literal["saved_model", "onnx", "litert", "keras"] = command_flag(
        "saved_model", "For export. onnx and litert need the extra `export`.", everyday=True
    )
    output_dir: str | None = command_flag(
        None, "For eval, predict and inspect: where to write, in place of the run's folder."
    )
    follow_links: bool = command_flag(
        False, "Writes through links that lead out of the run's folder."
    )
    max_train_steps: int | None = command_flag(
        None, "Stops at this step, without changing the schedule.", least=0
    )
    stop_threshold: float | None = flag(None, "Stops once the main metric reaches this value.")
    early_stopping_patience: int = flag(
        0, "Stops after this many evaluations without a new best; 0 turns that off.", least=0
    )
    epochs_between_evals: int = flag(1, "How often to evaluate.", least=1)
    log_every_steps: int = flag(100, "How often to record training metrics.", least=1)
    checkpoint_every_steps: int = flag(1000, "How often to save, besides evaluations.", least=1)
    checkpoint_every_seconds: float = flag(
        600.0, "The longest time between saves; 0 turns that off.", least=0
    )
    keep_checkpoints: int = flag(2, "How many to keep, besides the best.", least=1)
    profile_steps: tuple[int, ...] = command_flag(
        (), "The first and last step to profile for TensorBoard, such as 10,15."
    )
    tracker: Literal["mlflow", "wandb"] | None = command_flag(
        None, "Also logs the settings and metrics there. It needs the extra of that name."
    )
    audit: bool = command_flag(False, "Records what each step saw and did, for official.verify.")
    verbose: bool = command_flag(False, "Shows TensorFlow's own messages.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Hardware, Arithmetic, Recipe, Run, FlagSet):
    """The base of a model's settings. A subclass adds flags, and sets its recipe as defaults."""

    model: ClassVar[str]  # The name under which runs know their model.

    @classmethod
    def create(cls, given: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> Self:
        """Returns checked settings: those `given`, and a run's or the recipe's for the rest."""
        defaults = saved or cls.recipe_for(given)
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value  # JSON has no tuples.
            for name, value in {**defaults, **given}.items()
        }
        if values.get("portable", cls.portable) and "deterministic" not in given:
            values["deterministic"] = True
        settings = cls(**values)
        size = settings.micro_batch_size
        if saved and "micro_batch_size" not in given and size and size < settings.batch_size:
            # The run's size may be our own choice, and the flags may have changed the groups.
            size = round_up(size, settings.group_size or 1)
            settings = dataclasses.replace(settings, micro_batch_size=size)
        settings.check()
        return settings

    @classmethod
    def recipe_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults for a new run that depend on other flags, such as the model's size.

        Args:
            given: The flags that the user gave, and no others. They win over the result.
        """
        return {}

    @property
    def recipe_micro_batch_size(self) -> int:
        """The largest micro-batch by default, on a CPU or under --deterministic."""
        return 32

    @property
    def gpu_micro_batch_size(self) -> int | None:
        """The largest micro-batch by default on a GPU of 16 GB. None sets no limit."""
        return None

    @property
    def group_size(self) -> int | None:
        """How many examples the model takes together; a micro-batch never splits them."""
        return None

    @property
    def couples_whole_batch(self) -> bool:
        """Whether the forward pass itself sums over the global batch."""
        return False

    @property
    def weight_average_decay(self) -> float:
        """Above 0, a moving average of the weights is what is evaluated and exported."""
        return 0

    @property
    def stops_early(self) -> bool:
        """Whether evaluations may end the training."""
        return self.stop_threshold is not None or self.early_stopping_patience > 0

    @property
    def needs_weights(self) -> bool:
        """Whether the mode is of use only with trained weights."""
        return self.mode not in ("train", "inspect")

    @property
    def starts_pretrained(self) -> bool:
        """Whether there are weights worth using before any training."""
        return False

    @property
    def skips_bad_examples(self) -> bool:
        """Whether examples that cannot be read are skipped, and do not end the run."""
        return False

    @property
    def folder_flags(self) -> FolderFlags:
        """What the user has said about the files of the data folder."""
        return FolderFlags()

    def check_whole_groups(self) -> None:
        """For the `check` of a model with batch norm."""
        micro, group = self.micro_batch_size, self.group_size
        if micro and group and micro % group and micro < self.batch_size:
            raise UserError(
                f"--micro_batch_size {micro} would split batch norm's groups of {group}.",
                advice="Make it a multiple, or lower --bn_group_size.",
            )

    def check(self) -> None:
        """Refuses values out of range, and flags that cannot work together."""
        super().check()
        if not all(0 < fraction < 1 for fraction in self.lr_steps):
            raise UserError("--lr_steps takes fractions of the schedule, between 0 and 1.")
        if steps := self.profile_steps:
            if len(steps) > 2 or not 1 <= steps[0] <= steps[-1]:
                raise UserError("--profile_steps takes a first and a last step, such as 10,15.")
            if self.mode != "train":
                raise UserError("--profile_steps profiles training only.", advice="Leave it out.")
        if self.portable and not self.deterministic:
            raise UserError(
                "--portable implies --deterministic.", advice="To drop that, give --noportable."
            )
        if self.portable and (self.dtype != "fp32" or self.enable_xla):
            other = "--enable_xla" if self.enable_xla else f"--dtype {self.dtype}"
            raise UserError(
                f"{other} takes kernels by processor, so it is not --portable.", advice="Drop one."
            )
        if self.deterministic and self.fp16_compression:
            raise UserError(
                "--fp16_compression rounds by replica, so it is not --deterministic.",
                advice="Drop one.",
            )
        if self.use_synthetic_data and self.data_dir:
            raise UserError(
                "--use_synthetic_data and --data_dir both name the data.", advice="Drop one."
            )
        for mode, name in (("predict", "inputs"), ("export", "export_dir")):
            if (self.mode == mode) != bool(getattr(self, name)):
                raise UserError(
                    f"--mode {mode} and --{name} go together.", advice="Give both or neither."
                )
        if self.export_format != "saved_model" and self.mode != "export":
            raise UserError(
                "--export_format goes with --mode export.", advice="Give both or neither."
            )
        if self.tracker and self.mode != "train":
            raise UserError("--tracker logs training only.", advice="Leave it out.")
        if self.config and self.needs_weights:
            raise UserError(
                "--config starts a new run.", advice=f"For --mode {self.mode}, give --model_dir."
            )
        if self.output_dir and self.mode in ("train", "export"):
            raise UserError(
                "--output_dir is for eval, predict and inspect.", advice="Leave it out."
            )
        if self.mode == "train" and self.checkpoint == "best":
            raise UserError(
                "Training resumes from the last weights.", advice="Drop --checkpoint best."
            )
        if self.needs_weights and not (self.model_dir or self.starts_pretrained):
            raise UserError(
                f"--mode {self.mode} needs weights.", advice="Name a run with --model_dir."
            )
