# One 24 GB card. docs/scaling.md has its memory. It has run only on random weights.
model: Qwen/Qwen3-4B-Instruct-2507
env: ../rollouts/shop.py:Shop
tasks: ../rollouts/shop_tasks.py:train
dev_tasks: ../rollouts/shop_tasks.py:dev
eval_tasks: ../rollouts/shop_tasks.py:test
checker: ../rewards/shop_checker.py:check
format: plan

train:
  max_steps: 60
  eval_steps: 10
  tasks_per_step: 16
  num_generations: 8
  critic_steps: 1
  critic_groups: 8
  critic_generations: 8
  failure_lessons: 8

runtime:
  device: cuda
  dtype: bfloat16
  activation_checkpointing: true
  tree_tokens: 8192
  cache_mb: 6000
  max_context: 8192
  concurrency: 128
