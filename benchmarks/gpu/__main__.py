from benchmarks.gpu.stages import main

if __name__ == "__main__":
    main()
