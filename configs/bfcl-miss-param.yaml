# BFCL's multi_turn_miss_param, uncut: in each conversation a turn lacks a value, and the agent should ask.
# It is for testing the untrained model, with benchmarks/conversations.py. Its turns that expect no call pass
# whatever the agent does, so do not train on it.
model: ibm-granite/granite-4.0-350m
env: ../rollouts/bfcl_turns.py:Services
tasks: ../rollouts/bfcl_turns.py:train
dev_tasks: ../rollouts/bfcl_turns.py:dev
eval_tasks: ../rollouts/bfcl_turns.py:miss_param
checker: ../rewards/bfcl_turns_checker.py:check
strategy: react

agent:
  align_arguments: false  # BFCL grades arguments as they were written.
  max_plan_steps: 20      # As on the leaderboard.
  max_attempts: 4         # Each error costs one.
