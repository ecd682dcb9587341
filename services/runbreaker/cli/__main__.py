from runbreaker.cli.main import main

main(prog_name="runbreaker")
