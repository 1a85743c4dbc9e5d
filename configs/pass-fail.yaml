# The shop with a checker that says only pass or fail: 24 tasks with solutions, and 576 without.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: ../rollouts/shop.py:Shop
tasks: ../rollouts/shop_tasks.py:train
dev_tasks: ../rollouts/shop_tasks.py:dev
eval_tasks: ../rollouts/shop_tasks.py:test
checker: ../rewards/shop_checker.py:passes

agent:
  tool_detail: signatures
  max_attempts: 2
  max_plan_steps: 7
  max_plan_tokens: 80
  max_reflection_tokens: 72

train:
  resamples: 0

runtime:
  concurrency: 200

eval:
  max_tasks: 200
  max_base_tasks: 16
  controls: [first_attempt, blind_retry]
  broken_plans: 0
