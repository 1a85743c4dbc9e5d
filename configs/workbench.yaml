# WorkBench, on its makers' own tools. Its data is read from WORKBENCH_DIR, or else cloned into the cache.
model: ibm-granite/granite-4.0-350m
env: ../rollouts/workbench.py:Office
tasks: ../rollouts/workbench.py:train
dev_tasks: ../rollouts/workbench.py:dev
eval_tasks: ../rollouts/workbench.py:test
checker: ../rewards/workbench_checker.py:check

# The makers' own.
system: >-
  Today's date is Thursday, 2023-11-30 and the current time is 00:00:00. Remember the current date and time
  when answering queries. Meetings must not start before 9am or end after 6pm.

agent:
  tool_detail: compact  # Training teaches what the schemas say, in a quarter of the tokens.
  max_result_chars: 700
  max_attempts: 2
  review: before  # A sent email cannot be repaired.

lora:
  # The upper half of the layers, so that the backward pass stops halfway.
  target_modules: '.*layers\.(1[4-9]|2\d)\..*(_proj|_linear)'

warm_start:
  # The gold answers hold only the writes. GPT-4's runs of training tasks supply the look-ups.
  episodes: [../rollouts/workbench.py:logs]
  batch_size: 2
  epochs: 1
  learning_rate: 1.4e-4
  critic_examples: 160  # Broken solutions teach the format, and RL's rollouts the real mistakes.
  repair_examples: 0
  rehearsal_examples: 0  # No task lacks a value, and each example would cost a tool list.

train:
  max_minutes: 55
  max_steps: 200
  tasks_per_step: 6
  resamples: 0
  critic_groups: 0
  failure_lessons: 1
  learning_rate: 1.2e-4
  critic_learning_rate: 1.2e-4

runtime:
  concurrency: 137
  tree_tokens: 2048

eval:
  max_base_tasks: 24
  controls: [first_attempt, blind_retry]
  broken_plans: 0
