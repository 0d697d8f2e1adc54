# From this folder, so that the classes in fashion_mnist.py import by name:
#   lit-guide fit --config fashion_mnist.yaml
#   lit-guide test --config fashion_mnist.yaml --ckpt_path best
seed_everything: 0
model:
  class_path: lit_guide.ClassificationModule
  init_args:
    model:
      class_path: fashion_mnist.FashionNet
    num_classes: 10
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        weight_decay: 0.1
    scheduler:
      class_path: torch.optim.lr_scheduler.OneCycleLR
      init_args:
        max_lr: 0.004
    monitor: val_accuracy
    channels_last: true
data:
  class_path: fashion_mnist.FashionMNIST
  init_args:
    batch_size: 128
    train_transform: fashion_mnist.random_flip
trainer:
  max_epochs: 8
  devices: 1
  default_root_dir: runs/fashion_mnist
