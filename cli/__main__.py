from cli.main import main

if __name__ == "__main__":  # a worker's child may import this again
    main()
