# Repairing BFCL's calls: right answers for functions that training never saw are broken, and given back.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: ../rollouts/bfcl.py:Functions
tasks: ../rollouts/bfcl.py:train
dev_tasks: ../rollouts/bfcl.py:dev
eval_tasks: ../rollouts/bfcl.py:test
checker: ../rewards/bfcl_checker.py:check

agent:
  align_arguments: false  # BFCL grades arguments as they were written.
  max_attempts: 2
  tool_detail: signatures
  max_plan_tokens: 192
  max_reflection_tokens: 128
  checklist_first: false
  trace_values: true

warm_start:
  learning_rate: 1.0e-3
  epochs: 1
  repair_examples: 96
  critic_examples: 200
  checklist_examples: 0

train:
  max_steps: 32
  tasks_per_step: 12
  num_generations: 2
  resamples: 0
  critic_steps: 1
  critic_groups: 6
  failure_lessons: 12
  broken_share: 1.0
  learning_rate: 8.0e-4
  critic_learning_rate: 0  # RL made this critic pass more broken calls, at every rate that was tried.

runtime:
  dtype: float32

eval:
  max_tasks: 160
  max_base_tasks: 32
  max_dev_tasks: 0
  controls: [first_attempt]
  broken_plans: 128
