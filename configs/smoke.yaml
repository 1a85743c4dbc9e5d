# Every stage once, to see that a machine can train. It learns next to nothing.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: ../rollouts/shop.py:Shop
tasks: ../rollouts/shop_tasks.py:train
dev_tasks: ../rollouts/shop_tasks.py:dev
eval_tasks: ../rollouts/shop_tasks.py:test
checker: ../rewards/shop_checker.py:check

agent:
  max_attempts: 2
  tool_detail: signatures
  max_plan_tokens: 40
  max_reflection_tokens: 24

warm_start:
  learning_rate: 2.0e-3
  epochs: 1
  repair_examples: 0
  critic_examples: 16
  checklist_examples: 16

train:
  max_steps: 2
  save_steps: 1
  tasks_per_step: 2
  num_generations: 4
  critic_groups: 1
  critic_generations: 4
  failure_lessons: 1
  resamples: 0

eval:
  max_tasks: 4
  max_dev_tasks: 0
  controls: [first_attempt]
  broken_plans: 0
