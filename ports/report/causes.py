"""Every cause that a finding can have. Each has its entry in `docs/guide/causes.md`."""

CAUSES = (
    # Inference
    "missing_activation", "different_activation", "logits", "softmax_axis", "padding", "pooling",
    "stride", "dilation", "shape", "bias", "epsilon", "norm_axis", "flatten_order", "kernel_layout",
    "swapped_weights", "weights", "gate_order", "doubled_bias", "gru_reset", "mask", "batch_first",
    "recurrent_output", "attention_heads", "concat_order", "resize_mode", "layout", "scaling",
    "connection", "missing_layer", "training_mode", "unknown",
    # Preprocessing
    "pixel_scale", "normalization", "channel_order", "antialias", "crop", "jpeg_decoder",
    "exif_rotation", "greyscale", "random",
    # Training
    "momentum", "dropout", "frozen", "softmax_before_loss", "from_logits", "broadcast",
    "class_weight_divisor", "loss_reduction", "loss", "learning_rate", "optimizer",
    "optimizer_epsilon", "schedule", "weight_decay", "l2_or_weight_decay", "clipping", "constraint",
    "two_biases", "initial_scale", "sparse_gradients", "own_step",
    # Conversion
    "running_variance", "masked_statistics", "frozen_statistics", "synchronized", "regularizer",
    "activity_regularizer", "initializer", "extra_loss", "training_branch", "custom_gradient",
    "unused_weights", "merged_biases", "padding_row", "not_ported", "lost_state", "assertion",
    "kink",
)  # fmt: skip
