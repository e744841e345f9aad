# python -m ports.train --framework keras --config examples/run.yaml
model: mnist_cnn
data: sample
epochs: 5
batch_size: 100
eval_batch_size: 500
lr: 1e-3
checkpoint_interval: 1 # in epochs
log_interval: 20 # in batches

image_size: 28
kernel_size_1: 3
kernel_size_2: 5
filters_1: 10
filters_2: 20
