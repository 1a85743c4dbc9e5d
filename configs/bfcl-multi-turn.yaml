# BFCL's multi-turn conversations, on tools that really run, tested on scenarios that training never saw.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: ../rollouts/bfcl_turns.py:Services
tasks: ../rollouts/bfcl_turns.py:train
dev_tasks: ../rollouts/bfcl_turns.py:dev
eval_tasks: ../rollouts/bfcl_turns.py:test
checker: ../rewards/bfcl_turns_checker.py:check
strategy: plan_solve

agent:
  align_arguments: false  # BFCL grades arguments as they were written.
  tool_detail: signatures
  max_attempts: 2
  max_result_chars: 120

warm_start:
  learning_rate: 1.0e-3
  epochs: 1

train:
  max_steps: 4
  tasks_per_step: 8
  resamples: 0
  learning_rate: 3.0e-4

runtime:
  tree_tokens: 1536

eval:
  max_base_tasks: 16
  max_dev_tasks: 0
  controls: [first_attempt]
  broken_plans: 0
