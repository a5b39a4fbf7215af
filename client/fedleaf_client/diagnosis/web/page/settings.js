// What fedleaf wrote for this model: its classes, the page's texts, and where the model runs.
export const settings = await (await fetch("fedleaf-app.json")).json();

// The page's folder. Apps in different folders of one site keep their records apart.
export const HOME = new URL(".", import.meta.url);
