from sysuq_ros.cli.main import main

main()
