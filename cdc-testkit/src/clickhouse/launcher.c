// Runs `clickhouse local` from the library that ClickHouse's makers publish as chDB.

#include <stdio.h>

void *chdb_query_cmdline(int count, char **arguments);
const char *chdb_result_error(void *result);

int main(int count, char **arguments) {
  const char *error = chdb_result_error(chdb_query_cmdline(count, arguments));
  fprintf(stderr, "%s\n", error ? error : "the last query has ended");
  return 1;
}
