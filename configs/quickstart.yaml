# The shop on two CPU cores: 24 tasks with solutions, and 576 with only a checker.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: ../rollouts/shop.py:Shop
tasks: ../rollouts/shop_tasks.py:train
dev_tasks: ../rollouts/shop_tasks.py:dev
eval_tasks: ../rollouts/shop_tasks.py:test
checker: ../rewards/shop_checker.py:check

agent:
  tool_detail: signatures
  max_attempts: 2
  max_plan_steps: 7
  max_plan_tokens: 80
  max_reflection_tokens: 72

# Fewer steps than the default, to keep the run short.
train:
  max_steps: 10
  resamples: 0

runtime:
  concurrency: 200

eval:
  max_tasks: 200
  max_base_tasks: 16
  max_dev_tasks: 0
  controls: [first_attempt, blind_retry]
  broken_plans: 0
