from framework.host.system import restart_with_hash_seed

if __name__ == "__main__":
    restart_with_hash_seed()
    from framework.cli import main

    main()
