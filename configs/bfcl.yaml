# BFCL's single-turn categories, tested on functions that training never saw.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: ../rollouts/bfcl.py:Functions
tasks: ../rollouts/bfcl.py:train
dev_tasks: ../rollouts/bfcl.py:dev
eval_tasks: ../rollouts/bfcl.py:test
checker: ../rewards/bfcl_checker.py:check

agent:
  # BFCL grades one reply. The critic still judges it, but there is no repair.
  max_attempts: 1
  checklist_first: false
  tool_detail: signatures
  max_plan_tokens: 192
  max_reflection_tokens: 64

warm_start:
  learning_rate: 1.0e-3
  epochs: 1
  repair_examples: 0
  critic_examples: 96
  critic_batch_size: 4

train:
  max_steps: 8
  failure_lessons: 2
  learning_rate: 3.0e-4

eval:
  max_dev_tasks: 99
