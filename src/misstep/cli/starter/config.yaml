model: ibm-granite/granite-4.0-350m
env: tools.py:Library
tasks: tasks.jsonl

# These keep the first run short. Remove them to train at the default size.
agent:
  max_plan_tokens: 64
  max_reflection_tokens: 64
warm_start:
  batch_size: 4
  repair_examples: 16
  critic_examples: 96
  checklist_examples: 64
train:
  max_steps: 4
  tasks_per_step: 4
