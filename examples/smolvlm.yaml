# Fine-tunes SmolVLM on your own conversations:
#   plait train examples/smolvlm.yaml data.path=train.jsonl
#   plait train examples/smolvlm.yaml data.path=coco/captions.json 'data.prompt=Describe this picture.'
model:
  pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}  # one tile a picture instead of up to 17
  freeze: [vision]
data:
  path: ../train.jsonl  # a file, a folder or a hub name, in any layout of docs/reference/data.md
train:
  steps: 20
  global_batch: 8
  lr: 5e-5
  warmup_steps: 2
output: ../runs/smolvlm
