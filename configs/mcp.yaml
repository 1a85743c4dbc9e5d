# A smart home behind a real MCP server, which misstep starts, and starts again if it dies.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: mcp
tasks: ../rollouts/home_tasks.py:tasks
mcp:
  command: [python, ../rollouts/home_server.py]
  reset_tool: reset
  state_tool: state
