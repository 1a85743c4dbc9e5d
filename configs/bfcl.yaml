# BFCL's single-turn categories, tested on functions that training never saw.
model: ibm-granite/granite-4.0-350m
env: ../rollouts/bfcl.py:Functions
tasks: ../rollouts/bfcl.py:train
dev_tasks: ../rollouts/bfcl.py:dev
eval_tasks: ../rollouts/bfcl.py:test
checker: ../rewards/bfcl_checker.py:check

# BFCL grades one reply, which leaves a critic nothing to do.
strategy: react

agent:
  align_arguments: false  # BFCL grades arguments as they were written.
  max_attempts: 1
  max_turns: 1

warm_start:
  epochs: 1
  repair_examples: 0
  rehearsal_examples: 32  # Each costs a tool list, since no two tasks share one.

# RL has added nothing to the warm start on these tasks.
train:
  max_steps: 0

eval:
  max_dev_tasks: 99
  broken_plans: 0
