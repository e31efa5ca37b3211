from opserve._cli import main

main(prog_name="opserve")
