seed_everything: 0
model:
  class_path: lit_guide.ClassificationModule
  init_args:
    model:
      class_path: lit_guide.demo.DigitNet
    num_classes: 10
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        weight_decay: 0.05
    scheduler:
      class_path: torch.optim.lr_scheduler.OneCycleLR
      init_args:
        max_lr: 0.005
data:
  class_path: lit_guide.demo.Digits
  init_args:
    batch_size: 32
trainer:
  max_epochs: 12
  devices: 1
  log_every_n_steps: 10
  # Epochs take a fraction of a second, so a line for each says more than a bar.
  enable_progress_bar: false
  callbacks:
    - class_path: lit_guide.callbacks.EpochReport
    - class_path: lit_guide.callbacks.MemoryReport
