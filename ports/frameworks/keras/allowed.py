"""What a saved config may name without `--trust`, judged by the class that Keras would build.

Keras finds a class by its name, by its registered name or in its module, depending on its version
and on the file's form. An entry is allowed only if every one of those meanings is.
"""

import inspect
import re
import sys
from types import ModuleType
from typing import Any

from ports.ops.registry import READERS

Entry = dict[str, Any]

# The modules, under `keras.src` or `tf_keras.src`, whose classes only compute.
COMPUTING_MODULES = re.compile(
    r"(layers\.(activations?|attention|convolutional|locally_connected|merging|normalization"
    r"|pooling|preprocessing|regularization|reshaping|rnn|layer|kernelized)"
    r"|layers\.core\.(activation|dense|einsum_dense|embedding|identity|input_layer|masking"
    r"|reversible_embedding|ternary_dense|wrapper)"
    r"|models\.(functional|model|sequential)|applications|legacy\.layers"
    r"|engine\.(base_layer|base_preprocessing_layer|functional|input_layer|sequential|training)"
    r"|ops\.(core|einops|image|linalg|math|nn|numpy|operation)|random\.seed_generator|quantizers"
    r"|losses|metrics"
    r"|constraints|initializers|regularizers|dtype_policies|mixed_precision\.policy"
    r")(\.\w+)*"
)
# Of functions, there are only these. Others, such as `model_from_json`, load what they are given.
COMPUTING_FUNCTIONS = re.compile(r"activations(\.activations)?|ops\.(math|nn|numpy)")
# A TFOpLambda may name any TensorFlow function, and some of those write files.
PURE_FUNCTIONS = re.compile(
    r"(compat\.v1\.)?((__operators__|math|nn|linalg|image)\.\w+|cast|clip_by_value|concat|einsum"
    r"|boolean_mask|broadcast_to|convert_to_tensor|ensure_shape|expand_dims|fill|gather|identity"
    r"|one_hot|ones|ones_like|pad|range|repeat|reshape|reverse|roll|shape|size|slice|split|squeeze"
    r"|stack|stop_gradient|strided_slice|tensordot|tile|transpose|unstack|where|zeros|zeros_like)"
)
# The parts of sparse and ragged tensors, for which Keras 2 makes layers.
TENSOR_ATTRIBUTES = re.compile(
    r"indices|(flat_)?values|dense_shape|(nested_)?(row_splits|row_lengths|value_rowids)"
    r"|row_starts|row_limits|nrows|bounding_shape|merge_dims|to_tensor|to_sparse"
    r"|with_(values|flat_values|row_splits_dtype)"
)
RAGGED_CONSTRUCTORS = re.compile(r"RaggedTensor\.from_\w+")
# Classes that run what their config names: the option, and the values that it may have.
DISPATCHERS = {
    "TFOpLambda": (("function",), PURE_FUNCTIONS),
    "InstanceProperty": (("attr_name",), TENSOR_ATTRIBUTES),
    "ClassMethod": (("cls_symbol", "method_name"), RAGGED_CONSTRUCTORS),
}
# Where Keras looks for a class that comes with no module.
NAMESPACES = (
    *("layers", "legacy.layers", "models", "engine.base_layer", "initializers", "regularizers"),
    *("constraints", "dtype_policies", "mixed_precision.policy", "losses", "metrics"),
)


class Catalogue:
    """The classes and functions that one Keras can find, without importing anything."""

    def __init__(self, keras: ModuleType, custom: dict[str, Any]) -> None:
        self.keras = keras
        self.users = {**custom, **keras.utils.get_custom_objects()}
        self.stock: dict[str, Any] = {}
        for namespace in NAMESPACES:
            for module in self._modules(f"keras.{namespace}"):
                self.stock = vars(module) | self.stock
        if keras.__name__ == "tf_keras":
            from tf_keras.src.layers import serialization

            serialization.populate_deserializable_objects()
            self.stock |= serialization.LOCAL.ALL_OBJECTS

    def point_at_users_class(self, entry: Entry) -> bool:
        """Keep Keras from importing the module of a class that the user gave. True if it edits."""
        kind = entry["class_name"]
        if kind == "function" or self._is_stock(entry) or self._users(entry.get("registered_name")):
            return False
        name = next((name for name in (kind, kind.rpartition(">")[2]) if self._users(name)), None)
        if name is None or (name == kind and "module" not in entry):
            return False
        entry["class_name"] = name
        if "module" in entry:
            entry["registered_name"] = name
        return True

    def meanings(self, entry: Entry) -> list[Any]:
        """Everything that Keras might take the entry for. Empty if it would have to import it."""
        kind, module = entry["class_name"], entry.get("module")
        alias = str(entry.get("registered_name", kind))
        if kind == "function":
            name = str(entry.get("config"))
            users, by_name = self._users(name), []
            module = "keras.activations" if module == "builtins" else module
        else:
            name = kind
            users, by_name = self._users(alias), [self._users(kind), self.stock.get(kind)]
        found = [users, *by_name]
        if module and not users:
            if not self._in_module(module, name):
                return []
            found += [*self._in_module(module, name), *self._in_module(module, alias)]
        return [item for item in found if item is not None]

    def _is_stock(self, entry: Entry) -> bool:
        return bool(self._in_module(entry.get("module"), entry["class_name"]))

    def _users(self, name: Any) -> Any:
        return self.users.get(name) if isinstance(name, str) else None

    def _in_module(self, module: Any, name: str) -> list[Any]:
        return [vars(found)[name] for found in self._modules(str(module)) if name in vars(found)]

    def _modules(self, name: str) -> list[ModuleType]:
        """A module of Keras, under its public and its private name."""
        package, _, rest = name.partition(".")
        if package not in ("keras", "tf_keras"):
            return []
        rest = rest.removeprefix("src.")
        public: Any = self.keras
        for part in filter(None, rest.split(".")):
            public = getattr(public, "__dict__", {}).get(part)
        private = sys.modules.get(f"{self.keras.__name__}.src.{rest}")
        return [module for module in (public, private) if isinstance(module, ModuleType)]

    def objection(self, item: Any, options: Entry) -> str | None:
        """Why this class or function is not built from these options without `--trust`."""
        lineage = item.__mro__ if inspect.isclass(item) else [item]
        stock = [base for base in lineage if _module_in_keras(base)]
        names = [base.__name__ for base in stock]
        for name in DISPATCHERS.keys() & names:
            keys, allowed = DISPATCHERS[name]
            called = ".".join(str(options.get(key)) for key in keys)
            return None if allowed.fullmatch(called) else f"it calls {called}"
        if "TensorFlowOpLayer" in names:
            op = options.get("node_def", {}).get("op")
            return None if f"tf.{op}" in READERS else f"it calls {op}"
        if ("Lambda" in names and "function" in options) or "dropout_fn" in options:
            return "it holds a Python function"
        if {"IndexLookup", "TextVectorization"} & {*names} and _is_path(options.get("vocabulary")):
            return "it reads its vocabulary from a file"
        if _only_computes(item):
            return None
        # The user's own code is trusted, but not a loader of Keras's that it inherits.
        is_users = any(item is given for given in self.users.values())
        if is_users and (not stock or names[0] == "Lambda" or _only_computes(stock[0])):
            return None
        return "it is not among the parts of Keras that only compute"


def _module_in_keras(item: Any) -> str:
    package, _, rest = str(getattr(item, "__module__", "")).partition(".src.")
    return rest if package in ("keras", "tf_keras") else ""


def _only_computes(item: Any) -> bool:
    modules = COMPUTING_MODULES if inspect.isclass(item) else COMPUTING_FUNCTIONS
    return bool(modules.fullmatch(_module_in_keras(item)))


def _is_path(vocabulary: object) -> bool:
    """Anything but a list of words is taken for one."""
    if isinstance(vocabulary, dict):  # an array or a tuple, as Keras spells those
        content = vocabulary.get("config", vocabulary)
        words = content.get("value", content.get("items")) if isinstance(content, dict) else None
        return not isinstance(words, list)
    return not (vocabulary is None or isinstance(vocabulary, list))
