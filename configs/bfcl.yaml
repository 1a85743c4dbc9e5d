# BFCL's single-turn categories, tested on functions that training never saw.
model: HuggingFaceTB/SmolLM2-360M-Instruct
env: ../rollouts/bfcl.py:Functions
tasks: ../rollouts/bfcl.py:train
dev_tasks: ../rollouts/bfcl.py:dev
eval_tasks: ../rollouts/bfcl.py:test
checker: ../rewards/bfcl_checker.py:check

# BFCL grades one reply, which leaves a critic nothing to do.
strategy: plan_solve

agent:
  align_arguments: false  # BFCL grades arguments as they were written.
  max_attempts: 1
  tool_detail: signatures
  max_plan_tokens: 192

warm_start:
  learning_rate: 5.0e-4
  epochs: 1
  repair_examples: 0

train:
  max_steps: 8
  resamples: 0
  learning_rate: 2.0e-4

eval:
  max_dev_tasks: 99
  broken_plans: 0
