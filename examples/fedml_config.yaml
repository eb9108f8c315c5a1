# oarlock fed simulate examples/fedml_config.yaml               # downloads MNIST
# oarlock fed simulate digits --cf examples/fedml_config.yaml
common_args:
  training_type: cross_silo
  scenario: horizontal
  random_seed: 0
data_args:
  dataset: mnist
  partition_method: hetero
  partition_alpha: 0.5
model_args:
  model: lr
train_args:
  federated_optimizer: FedAvg
  client_num_in_total: 6
  client_num_per_round: 2
  comm_round: 3
  epochs: 1
  batch_size: 10
  client_optimizer: sgd
  learning_rate: 0.03
  weight_decay: 0.001
device_args:
  using_gpu: false
comm_args:
  backend: GRPC
