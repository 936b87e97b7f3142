from tokenmill.cli import main

main(prog_name="tokenmill")
