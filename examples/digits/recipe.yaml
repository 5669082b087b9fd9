# One model that reads, hears and draws digits. Run prepare.py first: docs/guides/models.md has the commands.
model:
  backbone: ../../runs/digits-input/backbone
  encoders:
    vision: ../../runs/digits-input/vision
    audio: {pretrained: openai/whisper-tiny, pad: false}  # padding these short clips is slow on a CPU
  generators:
    image: {pretrained: ../../runs/digits-input/pipeline, queries: 4}
  freeze: [audio]
data:
  path: ../../runs/digits-input/train.jsonl
  workers: 1
train:
  steps: 1400
  global_batch: 64
  lr: 1.5e-3
  warmup_steps: 50
  weight_decay: 0.05
  precision: fp32  # on a CPU, bf16 slows layers this narrow down
parallel:
  devices: 2
output: ../../runs/digits
