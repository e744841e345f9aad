"""Opening a `transformers` checkpoint, from a folder or by its name on the Hugging Face Hub."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ports.errors import PortsError, explained


def load(name: str, trust: bool) -> Any:
    """As the class that its config names, and in the precision that it was saved in."""
    if not importlib.util.find_spec("transformers"):
        raise PortsError(
            f"{name} is a checkpoint of transformers, which is not installed.",
            "Install the extra: pip install 'keras-torch-ports[transformers]'",
        )
    import transformers

    with explained(f"The checkpoint {name} cannot be opened"):
        saved, _ = transformers.PreTrainedConfig.get_config_dict(name)
        if saved.get("quantization_config"):
            raise PortsError(
                f"The checkpoint {name} is quantised, which has no port.",
                "Convert the one that it was made from, and then call Keras's `quantize`.",
            )
        named = next(iter(saved.get("architectures") or ()), "AutoModel")
        kind = getattr(transformers, named, None)
        if kind is None or saved.get("model_type") not in transformers.CONFIG_MAPPING:
            kind = _class_for_its_own_code(name, saved, named, trust)
        if not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
            raise PortsError(f"The config of {name} names {named}, which is no class of models.")
        model, loading = kind.from_pretrained(
            name,
            dtype="auto",
            trust_remote_code=trust,
            local_files_only=Path(name).is_dir(),
            output_loading_info=True,
            **dict.fromkeys(_unusual_kernels(saved), "eager"),
        )
    if missing := sorted(loading["missing_keys"]):
        raise PortsError(
            f"The checkpoint {name} lacks {len(missing)} weight(s) of {type(model).__name__}, "
            f"such as {missing[0]}.",
            "Load it with the class that it was saved from, and pass that to ports.convert.",
        )
    return model


def _unusual_kernels(config: dict[str, Any]) -> Iterator[str]:
    """A config may name a kernel for a GPU, or one that the library would fetch and run."""
    for key, item in config.items():
        if key.lstrip("_") in ("attn_implementation", "experts_implementation"):
            if item not in (None, "eager", "sdpa"):
                yield key.lstrip("_")
        elif isinstance(item, dict):
            yield from _unusual_kernels(item)


def _class_for_its_own_code(name: str, saved: dict[str, Any], named: str, trust: bool) -> Any:
    import transformers

    own = {auto: path for auto, path in saved.get("auto_map", {}).items() if "Model" in auto}
    if not own:
        raise PortsError(
            f"{name} is a {named}, which transformers {transformers.__version__} does not have.",
            "Upgrade transformers.",
        )
    if not trust:
        raise PortsError(f"{name} comes with code of its own.", "Pass --trust if you trust it.")
    matching = (auto for auto, path in own.items() if str(path).endswith(f".{named}"))
    return getattr(transformers, next(matching, next(iter(own))))
