# For the host that further GPU hosts join: PostgreSQL and Redis are published on one private address.
x-requires: ${DATA_FOLDER:?name the folder that all hosts mount}

services:
  postgres:
    ports: ["${PRIVATE_ADDRESS:?give this host's address on the private network}:5432:5432"]

  redis:
    ports: ["${PRIVATE_ADDRESS:?give this host's address on the private network}:6379:6379"]
