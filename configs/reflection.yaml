# The shop with faults, and every control: does reflection pay?
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: ../rollouts/shop.py:Shop
tasks: ../rollouts/shop_tasks.py:train
dev_tasks: ../rollouts/shop_tasks.py:dev
eval_tasks: ../rollouts/shop_tasks.py:test
checker: ../rewards/shop_checker.py:check

faults:
  timeout: 0.015
  rate_limit: 0.015
  transient: 0.015
  lasting: 0.005
  empty: 0.02
  stale: 0.02

agent:
  tool_detail: signatures
  max_plan_steps: 7
  max_plan_tokens: 80
  max_reflection_tokens: 72

train:
  max_steps: 16
  resamples: 0
  failure_lessons: 6

runtime:
  concurrency: 200

eval:
  max_base_tasks: 16
  controls: [first_attempt, blind_retry, no_critic, untrained_critic, shuffled_advice, supervised_only]
  broken_plans: 100
  repair_samples: 1
