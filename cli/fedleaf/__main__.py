from fedleaf.main import main

main()
