from agentaudit.cli import main

main(prog_name="agentaudit")
