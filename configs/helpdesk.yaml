model: HuggingFaceTB/SmolLM2-135M-Instruct
env: ../rollouts/helpdesk.py:Helpdesk
tasks: ../rollouts/helpdesk.py:tasks
