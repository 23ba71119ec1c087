# For a further GPU host, after gpu.yml: only the compute workers run here.
x-requires:
  - ${MAIN_HOST:?give the main host's private address}
  - ${DATA_FOLDER:?name the folder that all hosts mount}

services:
  postgres: !reset null
  redis: !reset null
  migrate: !reset null
  listener: !reset null
  reconciler: !reset null
  export: !reset null
  review: !reset null
  compute:
    depends_on: !reset null
  compute-gpu1:
    depends_on: !reset null
  compute-gpu2:
    depends_on: !reset null
  compute-gpu3:
    depends_on: !reset null
