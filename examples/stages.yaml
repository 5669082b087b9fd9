# Gives a language model eyes and ears. This first stage trains only the projectors:
#   plait train examples/stages.yaml data.path=train.jsonl
# A second stage starts from its result, and trains the backbone too:
#   plait train examples/stages.yaml data.path=train.jsonl model.pretrained=runs/stage1/model \
#     'model.freeze=[vision, audio]' train.lr.backbone=5e-5 train.lr.default=2e-4 output=runs/stage2
model:
  backbone: HuggingFaceTB/SmolLM2-135M-Instruct
  encoders:
    vision: {pretrained: google/siglip-base-patch16-224, max_tiles: 1}
    audio: openai/whisper-tiny
  freeze: [vision, audio, backbone]
data:
  path: ../train.jsonl  # a file, a folder or a hub name, in any layout of docs/reference/data.md
train:
  steps: 20
  global_batch: 8
  lr: 1e-3
  warmup_steps: 2
output: ../runs/stage1
