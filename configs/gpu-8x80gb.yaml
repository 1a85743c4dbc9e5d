# Eight 80 GB cards, under accelerate/multi-gpu.yaml. docs/scaling.md has its memory.
# It has run only on random weights, with one card's share of a step.
model: Qwen/Qwen3-8B
env: ../rollouts/shop.py:Shop
tasks: ../rollouts/shop_tasks.py:train
dev_tasks: ../rollouts/shop_tasks.py:dev
eval_tasks: ../rollouts/shop_tasks.py:test
checker: ../rewards/shop_checker.py:check
format: plan

train:
  max_steps: 60
  eval_steps: 10
  tasks_per_step: 128
  num_generations: 8
  critic_steps: 1
  critic_groups: 64
  critic_generations: 8
  failure_lessons: 64

runtime:
  device: cuda
  dtype: bfloat16
  activation_checkpointing: true
  tree_tokens: 32768
  cache_mb: 32000
  max_context: 8192
  concurrency: 256
