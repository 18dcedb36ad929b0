from gpunb._cli import main

raise SystemExit(main())
