from jaxsched.cli.main import program

program()
