"""`python -m opdock check ADAPTER`"""

from ._check.command import main

raise SystemExit(main())
