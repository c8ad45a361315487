-- A database in SQL_ASCII takes bytes for characters, so its suffixes were cut inside some. The pattern knows UTF-8.
DELETE FROM request_suffixes WHERE getdatabaseencoding() = 'SQL_ASCII';
INSERT INTO request_suffixes
SELECT DISTINCT suffix, id
FROM requests, generate_series(1, length(folded_name)) AS start,
    substring(substr(folded_name, start), '^(?:[^\x80-\xbf][\x80-\xbf]*){1,24}') AS suffix
WHERE getdatabaseencoding() = 'SQL_ASCII' AND suffix IS NOT NULL;
