"""How findings are classified. Each member's value is its name in lower case."""

from enum import StrEnum, auto


class Scope(StrEnum):
    """What a finding affects."""

    INFERENCE = auto()
    TRAINING = auto()


class Stage(StrEnum):
    """Where in a training step two setups first differ."""

    START = auto()
    LOSS = auto()
    GRADIENTS = auto()
    UPDATE = auto()
    STATISTICS = auto()


class Cause(StrEnum):
    """Why two models differ. Each cause has its entry in `docs/guide/causes.md`."""

    # Inference
    MISSING_ACTIVATION = auto()
    DIFFERENT_ACTIVATION = auto()
    LOGITS = auto()
    SOFTMAX_AXIS = auto()
    PADDING = auto()
    POOLING = auto()
    STRIDE = auto()
    DILATION = auto()
    SHAPE = auto()
    BIAS = auto()
    EPSILON = auto()
    NORM_AXIS = auto()
    FLATTEN_ORDER = auto()
    KERNEL_LAYOUT = auto()
    SWAPPED_WEIGHTS = auto()
    WEIGHTS = auto()
    GATE_ORDER = auto()
    DOUBLED_BIAS = auto()
    GRU_RESET = auto()
    MASK = auto()
    BATCH_FIRST = auto()
    RECURRENT_OUTPUT = auto()
    ATTENTION_HEADS = auto()
    POSITIONS = auto()
    CONCAT_ORDER = auto()
    RESIZE_MODE = auto()
    LAYOUT = auto()
    SCALING = auto()
    CONNECTION = auto()
    MISSING_LAYER = auto()
    TRAINING_MODE = auto()
    UNKNOWN = auto()

    # Preprocessing
    PIXEL_SCALE = auto()
    NORMALIZATION = auto()
    CHANNEL_ORDER = auto()
    ANTIALIAS = auto()
    CROP = auto()
    JPEG_DECODER = auto()
    EXIF_ROTATION = auto()
    GREYSCALE = auto()
    RANDOM = auto()

    # Training
    MOMENTUM = auto()
    DROPOUT = auto()
    FROZEN = auto()
    SOFTMAX_BEFORE_LOSS = auto()
    FROM_LOGITS = auto()
    BROADCAST = auto()
    CLASS_WEIGHT_DIVISOR = auto()
    LOSS_REDUCTION = auto()
    LOSS = auto()
    LEARNING_RATE = auto()
    OPTIMIZER = auto()
    OPTIMIZER_EPSILON = auto()
    SCHEDULE = auto()
    WEIGHT_DECAY = auto()
    L2_OR_WEIGHT_DECAY = auto()
    CLIPPING = auto()
    CONSTRAINT = auto()
    TWO_BIASES = auto()
    INITIAL_SCALE = auto()
    SPARSE_GRADIENTS = auto()
    OWN_STEP = auto()

    # Conversion
    RUNNING_VARIANCE = auto()
    MASKED_STATISTICS = auto()
    FROZEN_STATISTICS = auto()
    SYNCHRONIZED = auto()
    REGULARIZER = auto()
    ACTIVITY_REGULARIZER = auto()
    INITIALIZER = auto()
    EXTRA_LOSS = auto()
    TRAINING_BRANCH = auto()
    CUSTOM_GRADIENT = auto()
    UNUSED_WEIGHTS = auto()
    MERGED_BIASES = auto()
    PADDING_ROW = auto()
    NOT_PORTED = auto()
    LOST_STATE = auto()
    ASSERTION = auto()
    KINK = auto()
