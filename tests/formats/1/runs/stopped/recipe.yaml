model: /tmp/nbfinetune-sample/model
data:
  source: /tmp/nbfinetune-sample/chats.jsonl
  eval: 2
lora:
  r: 2
train:
  max_steps: 100
  per_device_train_batch_size: 2
  learning_rate: 0.001
  eval_steps: 100
  save_total_limit: 1
compute:
  gpus: 0
  env:
    OMP_NUM_THREADS: '1'
