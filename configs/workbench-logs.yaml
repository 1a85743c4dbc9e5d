# WorkBench from logs alone, with GPT-4's recorded runs as the large model. Only the checker sees a gold call.
model: ibm-granite/granite-4.0-350m
env: ../rollouts/workbench.py:Office
logs: ../rollouts/workbench_logs.py:logs
eval_tasks: ../rollouts/workbench_logs.py:test
checker: ../rewards/workbench_checker.py:check

# The makers' own.
system: >-
  Today's date is Thursday, 2023-11-30 and the current time is 00:00:00. Remember the current date and time
  when answering queries. Meetings must not start before 9am or end after 6pm.

roles:
  # Its list prices in dollars, when the logs were made.
  large_planner: {model: gpt-4, logs: ../rollouts/workbench_logs.py:gpt4, input_price: 30, output_price: 60}

hierarchy:
  budget: 0.065  # A little under a third of what GPT-4 costs on a dev task.

agent:
  tool_detail: compact
  max_result_chars: 700
  max_attempts: 2
  review: before
  input_price: 0.1  # An assumed price for hosting a model of this size.
  output_price: 0.1

lora:
  target_modules: '.*layers\.(1[4-9]|2\d)\..*(_proj|_linear)'

warm_start:
  batch_size: 2
  epochs: 1
  learning_rate: 1.4e-4
  critic_examples: 160
  repair_examples: 0
  rehearsal_examples: 0

train:
  max_steps: 0  # RL is slow here, and ten steps gained nothing measurable. The rest is for a longer try.
  tasks_per_step: 12
  temperature: 0.7
  resamples: 0
  critic_groups: 0
  failure_lessons: 1

runtime:
  concurrency: 137
  tree_tokens: 2048

eval:
  max_base_tasks: 8
  controls: [first_attempt]
  broken_plans: 0
