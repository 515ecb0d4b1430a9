from despina.cli.main import main

raise SystemExit(main())
