from recipes.beliefs import BeliefsRecipe

if __name__ == "__main__":
    BeliefsRecipe.main()
