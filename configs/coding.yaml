# Small functions, with a critic that reads the failing tests. This runs code that the model writes, so it
# needs `allow_code=true` on the command line. rollouts/coding.py says what that risks.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: ../rollouts/coding.py:Coding
tasks: ../rollouts/coding.py:tasks
checker: ../rollouts/coding.py:check

agent:
  max_plan_tokens: 64

runtime:
  concurrency: 8  # Each may have a process running against the clock.
