-- A database in SQL_ASCII takes bytes for characters, so its suffixes were cut inside some. The pattern knows UTF-8.
DELETE FROM request_suffixes WHERE getdatabaseencoding() = 'SQL_ASCII';
INSERT INTO request_suffixes
SELECT DISTINCT suffix, id
FROM requests, generate_series(1, length(folded_name)) AS start,
    substring(substr(folded_name, start), '^(?:[^\x80-\xbf][\x80-\xbf]*){1,24}') AS suffix
WHERE getdatabaseencoding() = 'SQL_ASCII' AND suffix IS NOT NULL;

-- An old node takes up to a second to notice a migration, and would write rows without what the new schema derives
-- from them. Each such commit has an event, so that is where it is stopped. The node takes the error for an outage.
CREATE FUNCTION refuse_old_node() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('application_name') = 'joomiz'
        AND CAST(coalesce(current_setting('joomiz.schema', TRUE), '0') AS BIGINT) < (SELECT max(number) FROM migrations)
    THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'a newer Joomiz has migrated the database';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER refuse_old_node BEFORE INSERT ON events EXECUTE FUNCTION refuse_old_node();

-- A change writes its row twice, as an intent and as a result. With room on its page, the second spares the index.
ALTER TABLE resources SET (fillfactor = 45);
