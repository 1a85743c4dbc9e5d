# TextWorldExpress: one pair for four games, with 100 gold paths a game and the score as the only reward.
model: ibm-granite/granite-4.0-350m
env: ../rollouts/textworld.py:Game
tasks: ../rollouts/textworld.py:train
dev_tasks: ../rollouts/textworld.py:dev
eval_tasks: ../rollouts/textworld.py:test

agent:
  tool_detail: compact
  max_plan_steps: 20
  max_plan_tokens: 48
  checklist_first: false  # What a game needs is found out by playing it.

lora:
  target_modules: '.*layers\.(1[4-9]|2\d)\..*(_proj|_linear)'

warm_start:
  batch_size: 2
  epochs: 1
  critic_examples: 100
  critic_batch_size: 3  # In batches of 12, so few reviews do not teach the format.
  rehearsal_examples: 0  # Nobody is there to answer a question.

train:
  max_minutes: 65
  tasks_per_step: 8
  num_generations: 4
  learning_rate: 1.2e-4
  max_edits: 0  # A move depends on all those before it, so edits only cost time.
  resamples: 0

runtime:
  tree_tokens: 2048

eval:
  max_base_tasks: 8
  controls: [blind_retry]
  broken_plans: 0
