# A script that writes OUTPUT: a row {"path", "text"} for each of HEADERS, which are paths under ROOT, joined by commas.

string(REPLACE "," ";" headers "${HEADERS}")
set(rows "")
foreach(header ${headers})
  file(READ ${ROOT}/${header} text)
  string(APPEND rows "{\"${header}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${rows}")
