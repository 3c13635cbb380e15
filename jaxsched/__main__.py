from jaxsched.cli.main import main

main()
